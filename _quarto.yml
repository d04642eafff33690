# nbs/_quarto.yml links here, and paths are relative to nbs/.
project:
  type: website
  render: ["**/*.ipynb"]

filters: [links.lua]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-depth: 2
    toc-expand: true
    code-copy: hover
    html-math-method: mathml
    grid:
      body-width: 1000px
      margin-width: 200px

website:
  page-navigation: true
  search: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - text: Overview
        href: index.ipynb
      - section: Start here
        contents:
          - tutorials/00_weights.ipynb
          - tutorials/01_compress.ipynb
          - tutorials/02_pruning.ipynb
          - tutorials/03_distillation.ipynb
          - tutorials/04_fused_loss.ipynb
      - section: More jobs
        contents:
          - tutorials/05_search.ipynb
          - tutorials/06_classifier.ipynb
          - tutorials/07_instructions.ipynb
          - tutorials/08_ship.ipynb
          - tutorials/09_extend.ipynb
      - section: The methods
        contents:
          - section: Calibration
            contents:
              - api/calibration/statistics.ipynb
              - api/calibration/collector.ipynb
              - api/calibration/recording.ipynb
              - api/calibration/walk.ipynb
              - api/calibration/layers.ipynb
              - api/calibration/sweep.ipynb
              - api/calibration/graphs.ipynb
          - section: Pruning
            contents:
              - api/pruning/patterns.ipynb
              - api/pruning/solvers.ipynb
              - api/pruning/sparse.ipynb
              - api/pruning/elimination.ipynb
              - api/pruning/refit.ipynb
              - api/pruning/search.ipynb
              - api/pruning/structured.ipynb
              - api/pruning/axes/hidden.ipynb
              - api/pruning/axes/experts.ipynb
              - api/pruning/vocabulary.ipynb
          - section: Recovery and distillation
            contents:
              - api/pruning/descent.ipynb
              - api/pruning/blockwise.ipynb
              - api/losses/logits.ipynb
              - api/losses/divergences.ipynb
              - api/losses/fused.ipynb
              - api/losses/features.ipynb
              - api/distillation/loop.ipynb
              - api/distillation/trainer.ipynb
          - section: Quantization
            contents:
              - api/quantization/grid.ipynb
              - api/quantization/rounding.ipynb
              - api/quantization/blocks.ipynb
              - api/quantization/codebooks.ipynb
              - api/calibration/sensitivity.ipynb
              - api/calibration/curvature.ipynb
              - api/quantization/allocation.ipynb
              - api/quantization/training.ipynb
              - api/quantization/tuning.ipynb
              - api/quantization/dynamic.ipynb
          - section: Shipping
            contents:
              - api/merging/methods.ipynb
              - api/formats/gguf_file.ipynb
              - api/formats/onnx_file.ipynb
              - api/evaluation/quality.ipynb
              - api/goals/candidates.ipynb
              - api/goals/trials.ipynb
              - api/goals/search.ipynb
      - section: Reference
        contents: reference/**
      - section: Every module
        contents: api/**

metadata-files: [nbdev.yml]
