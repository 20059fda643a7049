site_name: Truestep
use_directory_urls: false
theme:
  name: material
  font: false # So that the site loads nothing from elsewhere.
  features: [content.code.copy, navigation.sections]
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions: [pymdownx.superfences, pymdownx.highlight]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_source: false
            show_root_toc_entry: false
            merge_init_into_class: true
            separate_signature: true
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - index.md
  - recipe.md
  - How to: [accumulation.md, auxiliary-losses.md, data-parallel.md, shared-cnn.md, tuning.md]
  - Your own parts: [swapping.md, writing-a-recipe.md, stepper.md]
  - Environments: [environments.md, checking.md]
  - Teams: [multi-agent.md, opponents.md, attention.md]
  - Runs: [runs.md, checkpoints.md, from-python.md]
  - Studies: [grids.md, comparing.md]
  - Reference: [settings.md, api.md, algorithms.md, memory.md, curiosity.md, other-libraries.md]
  - Benchmarks and internals: [speed.md, returns.md, compiling.md, architecture.md]
