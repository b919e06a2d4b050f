site_name: ftlaunch
site_dir: build/site
hooks: [scripts/site_links.py]
theme:
  name: readthedocs
  highlightjs: false
validation:
  anchors: warn
  omitted_files: warn
nav:
  - Learn:
      - index.md
      - installing.md
      - tutorial.md
      - glossary.md
  - Guides:
      - guides/classification.md
      - guides/json.md
      - guides/chat.md
      - guides/preferences.md
      - guides/rl.md
      - guides/long-examples.md
      - guides/cluster.md
  - Training:
      - data.md
      - recipes.md
      - rl.md
      - generation.md
      - images.md
      - models.md
      - planning.md
      - importing.md
      - your-script.md
  - After training:
      - using-a-run.md
      - evaluation.md
  - Machines and failures:
      - hardware.md
      - parallelism.md
      - clusters.md
      - recovery.md
      - saving.md
      - soundness.md
  - Reference:
      - commands.md
      - configuration.md
      - findings.md
      - troubleshooting.md
      - formats.md
      - performance.md
      - gauntlet.md
      - architecture.md
