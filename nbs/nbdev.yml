project:
  output-dir: _docs

website:
  title: "entrenar"
  site-url: ""
  description: "Make a Hugging Face model smaller and faster, and see what that cost"
  repo-branch: main
  repo-url: ""
