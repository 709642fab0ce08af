site_name: trackopt
site_description: Gradient-tracking and variance-reducing optimizers on generated kernels
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Start: index.md
  - Tutorial: tutorial.md
  - Using it:
      - Choosing a rule: choosing.md
      - Functional API: functional.md
      - torch: torch.md
      - Trainers and optax: trainers.md
      - Muon, SOAP and Adafactor: matrices.md
      - Linear models: linear-models.md
      - Sparse gradients: sparse-gradients.md
      - Wrappers: wrappers.md
      - Less memory: memory.md
      - Two gradients and minimize: two-gradients.md
      - Libraries and devices: libraries.md
      - GPUs and other devices: gpus.md
      - Many processes: distributed.md
      - Writing a rule: writing-a-rule.md
      - Racing rules: race.md
  - Reference:
      - Algorithms: algorithms.md
      - State format: state-format.md
      - Backends and testing: backends.md
      - How it works: design.md
      - Glossary: glossary.md
      - API: api.md
      - Changelog: changelog.md
  - Measurements:
      - The papers' claims: evidence.md
      - Speed: speed.md
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets: { check_paths: true }
  - toc: { permalink: true }
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            group_by_category: false
            separate_signature: true
