import pytest

from latent_ood.settings import config_names, finalize, load_config


def test_sample_is_the_papers_recipe():
    config = load_config("sample")
    train = config.train
    assert (config.num_seeds, train.epochs, train.batch_size, train.learning_rate) == (50, 500, 128, 1e-3)
    assert (train.noise_sigma, train.schedule, train.max_shift, train.label_smoothing) == (1.2, "constant", 0, 0)


@pytest.mark.parametrize("name", config_names())
def test_shipped_configs_are_valid(name):
    assert finalize(load_config(name + ":1" * name.startswith("ucm")), {"num_seeds": "7"}).num_seeds == 7


@pytest.mark.parametrize("text", ["1,5", "(1, 5)", "[1,5,]"])
def test_tuples_as_people_type_them(text):
    assert finalize(load_config("demo"), {"analysis.k": text}).analysis.k == (1, 5)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("train.epoch", "3", "did you mean 'train.epochs'"),
        ("alpha", "0.1", "did you mean 'analysis.alpha'"),
        ("train.epochs", "2.5", "whole number"),
        ("train.epochs", "0", "at least 1"),
        ("train.noise_sigma", "nan", "at least 0"),
        ("train.learning_rate", "inf", "above 0"),
        ("train.dtype", "float16", "one of float32, bfloat16"),
        ("train.max_shift", "16", "below half"),
        ("analysis.alpha", "1", "between 0 and 1"),
        ("analysis.k", "(1,x)", "whole number"),
        ("analysis.k", "()", "not be empty"),
        ("analysis.k", "1,1", "repeats"),
        ("data.size", "30", "multiple of 8"),
    ],
)
def test_bad_overrides_name_the_key(key, value, message):
    with pytest.raises(ValueError, match=message) as caught:
        finalize(load_config("demo"), {key: value})
    assert key in str(caught.value)


def test_config_file_with_an_argument(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from latent_ood.settings import load_config\n"
        "def get_config(seeds):\n"
        "    config = load_config('demo')\n"
        "    config.num_seeds = int(seeds)\n"
        "    return config\n"
    )
    assert load_config(f"{tmp_path}/mine.py:9").num_seeds == 9
    with pytest.raises(ValueError, match="does not load"):
        load_config(f"{tmp_path}/mine.py:nine")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=dmeo"], "no config 'dmeo'"),
        (["--config=demo", "stray"], "stray"),
        (["--config=demo", "--config.num_seeds"], "expected one argument"),
        (["--config=demo", "--config.num_seeds", "-1"], "at least 1"),
        (["--config=demo", "--config.analysis.alpha=0.001"], "at least 999"),
        (["--config=demo", "--config.optional.coil=nowhere"], "is not a folder"),
        (["--config=sample"], "python -m latent_ood.download sample --out="),
        (["--config=mstar", "--config.data.root=nowhere"], "sdms.afrl"),
    ],
)
def test_train_refuses_in_one_line_and_writes_nothing(refusal, tmp_path, arguments, message):
    assert message in refusal("train", f"--workdir={tmp_path}/run", *arguments)
    assert not (tmp_path / "run").exists()
