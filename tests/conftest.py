import warm  # noqa: F401
