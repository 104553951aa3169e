site_name: autocast
site_description: Mixed precision for NumPy
strict: true
use_directory_urls: false  # so that site/index.html opens with no server
exclude_docs: |
  *.py
  __pycache__
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

theme:
  name: readthedocs
  highlightjs: false  # which would be fetched from elsewhere
  navigation_depth: 2
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 2}

hooks: [docs/generated_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            extensions: ["docs/generated_pages.py:Docstrings"]
            line_length: 90
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false

nav:
  - index.md
  - tutorial.md
  - Guides:
      - variables.md
      - audit.md
      - nn.md
      - quantization.md
      - calibration.md
      - gradients.md
      - training.md
      - finetuning.md
      - layers.md
      - distribution.md
      - files.md
      - exchange.md
  - Reference:
      - casting.md
      - training-reference.md
      - keras.md
      - performance.md
      - changelog.md
  - Development:
      - contributing.md
      - architecture.md
