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
      - section: Tutorials
        contents: tutorials/**
      - section: Reference
        contents: reference/**
      - section: API
        contents: api/**

metadata-files: [nbdev.yml]
