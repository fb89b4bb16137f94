site_name: torchkiln
strict: true
# So that the site also opens from a folder.
use_directory_urls: false
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  *.toml
  __pycache__/
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: black }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: black }
extra_css: [site.css]
markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

nav:
  - Getting started:
      - torchkiln: index.md
      - I have somebody's code: first-install.md
      - I maintain an extension: tutorial.md
  - Guides for somebody's code:
      - repositories.md
      - run.md
      - Notebooks: notebooks.md
      - cluster.md
      - docker.md
      - uv.md
      - upgrading.md
      - Old code: old-code.md
      - Installing from an index: installing.md
      - It does not import: doctor.md
      - Windows and macOS: other-systems.md
  - Guides for maintainers:
      - Building: building.md
      - recipes.md
      - kernel.md
      - speed.md
      - Dependencies: dependencies.md
      - Any torch: any-torch.md
      - One wheel for every torch: stable-abi.md
      - Arm: arm.md
      - conda: conda.md
      - Testing: testing.md
      - Publishing: publishing.md
      - GitHub Actions: github-actions.md
      - Moving a project in: moving-in.md
      - Inspecting a wheel: inspect.md
      - Auditing a wheel: audit.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/recipe-keys.md
      - Shipped recipes: shipped-recipes.md
      - reference/ports.md
      - reference/troubleshooting.md
      - diffadam.md
      - limitations.md
      - changelog.md
  - How it works:
      - concepts.md
      - toolchains.md
      - builders.md
      - fast-compile.md
      - output-tree.md
      - pages.md
      - contributing.md
