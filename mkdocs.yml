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
      - One call: microbatches.md
      - Many calls: optimizer.md
      - Replicas: replicas.md
      - Sparse gradients: sparse.md
      - Threads: blocking.md
      - Testing your step: testing.md
  - Examples:
      - Frameworks: frameworks.md
      - Recipes: recipes.md
      - Checkpoints: checkpoints.md
      - Fine-tuning GPT-2: finetuning.md
      - Coming from MultiSteps: from-multisteps.md
      - Coming from TensorFlow: from-tensorflow.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - FAQ: faq.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
