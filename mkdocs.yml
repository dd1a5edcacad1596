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
      - The gradient alone: value-and-grad.md
      - Optimizers and accumulate: optimizer.md
      - Padding: padding.md
      - Memory and precision: memory.md
      - Several devices: meshes.md
      - Sparse gradients: sparse.md
      - Frameworks: frameworks.md
      - Checkpoints: checkpoints.md
      - Single microbatches: microbatches.md
  - Examples:
      - Recipes: recipes.md
      - Fine-tuning: finetuning.md
  - Porting:
      - From optax: from-optax.md
      - TensorFlow's accumulators: accumulators.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - FAQ: faq.md
      - Benchmarks: benchmarks.md
      - Contributing: contributing.md
