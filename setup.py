"""Packaging. Every fact comes from settings.ini, which nbdev reads too."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]

extras = {key.removeprefix("extra_"): value.split() for key, value in settings.items() if key.startswith("extra_")}
extras["all"] = [item for name, group in extras.items() if name not in ("dev", "bench") for item in group]

setup(
    name=settings["lib_name"],
    version=settings["version"],
    description=settings["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    keywords=settings["keywords"],
    author=settings["author"],
    license="Apache-2.0",
    python_requires=f">={settings['min_python']}",
    packages=find_packages(include=["entrenar", "entrenar.*"]),
    package_data={"entrenar": ["py.typed", "*/*.json", "*/*.jsonl", "*/*.txt", "*/*.jinja"]},
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={
        "console_scripts": settings["console_scripts"].split(),
        "nbdev": ["entrenar=entrenar._modidx:d"],
    },
)
