import re

from conftest import ROOT

from latent_ood.settings import flatten, load_config


def test_the_api_examples_run():
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(encoding="utf-8"), re.DOTALL):
        exec(block, namespace)
    assert namespace["detector"].is_outlier(namespace["queries"]).mean() < 0.1


def test_every_config_key_is_documented():
    text = (ROOT / "docs/configuration.md").read_text(encoding="utf-8")
    keys = flatten(load_config("sample")) | flatten(load_config("ucm:1"))
    assert [key for key in keys if f"`{key}`" not in text] == ["study"]
