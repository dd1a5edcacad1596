site_name: jaccum
site_description: Gradient accumulation for JAX
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Tour: index.md
  - Guide:
      - A training step: train-step.md
      - The gradient alone: microbatches.md
      - Many calls, one update: optimizer.md
      - Losses: losses.md
      - Any function: any-function.md
      - Memory: memory.md
      - Meshes: meshes.md
      - pmap and shard_map: replicas.md
      - Sparse gradients: sparse.md
      - Checkpoints: checkpoints.md
      - Frameworks: frameworks.md
      - Slow workers: blocking.md
      - Testing your step: testing.md
  - Examples:
      - Training recipes: recipes.md
      - Language model recipes: language-models.md
      - Low precision: precision.md
      - Fine-tuning GPT-2: finetuning.md
      - Fine-tuning a sentence encoder: encoder.md
      - Coming from optax: from-multisteps.md
      - Coming from TensorFlow: from-tensorflow.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - FAQ: faq.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
