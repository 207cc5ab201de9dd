import contextlib
import re
from dataclasses import asdict
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chargpt import Settings, UserError, load_settings
from chargpt.options import PRESETS, config_settings, parse_value, preset_names, to_toml
from chargpt.settings import FIELDS


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid_and_every_line_is_commented(name):
    assert config_settings(name).name == name
    assert all("#" in line for line in (PRESETS / f"{name}.toml").read_text().splitlines() if line)


def test_transformer_base_is_as_specified():
    expected = {"n_layer": 6, "n_embd": 768, "n_head": 12, "ffn_dim": 3072, "activation": "relu"}
    expected |= {"dropout": 0.1, "optimizer": "adamw", "learning_rate": 1e-4, "weight_decay": 0.01}
    expected |= {"batch_size": 64, "block_size": 512, "max_iters": 100_000, "warmup_iters": 4000}
    assert (expected | {"schedule": "cosine"}).items() <= asdict(
        load_settings("transformer-base")
    ).items()


def test_all_problems_are_reported_at_once_with_suggestions(cli):
    Path("mine.toml").write_text('n_layers = 2\ndropout = 2\nactivation = "rleu"\nn_head = 5\n')
    result = cli("train", "--config=mine.toml", "--learnig-rate", "1", "--batch_size=many")
    result.refused("n_layers", "dropout", "swiglu", "n_head", "learning_rate", "batch_size")
    assert re.search(r"\bn_layer\b", result.err)
    cli("train", "--config=qiuck").refused("qiuck", "quick")
    for path in (r"C:\Users\me\book.txt", r"C:\temp\new.txt"):  # only the first is not TOML
        Path("mine.toml").write_text(f'data = "{path}"')
        cli("train", "--config=mine.toml").refused("slashes")
    Path("mine.toml").write_text("n_layer = = 2")
    cli("train", "--config=mine.toml").refused("TOML", "line 1")


@pytest.mark.parametrize(
    "name", [name for name, field in FIELDS.items() if field.type in (int, float)]
)
def test_every_number_is_range_checked(name):
    for value in (-1, float("nan"), float("inf"), True, "1"):
        with pytest.raises(UserError, match=name):
            Settings(**{name: value})


def test_help_covers_every_setting(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help")
    help_text = capsys.readouterr().out
    for name in FIELDS:
        assert f"--{name.replace('_', '-')} " in help_text


VALUES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.lists(st.text())


@given(st.dictionaries(st.sampled_from(sorted(FIELDS)), VALUES, max_size=2), st.text())
def test_any_values_are_refused_or_survive_a_trip_through_toml(values, text):
    candidates = [values, {name: parse_value(name, text) for name in values}]
    for candidate in candidates:
        settings = None
        with contextlib.suppress(UserError):
            settings = Settings.from_values(candidate | {"out_dir": ""})
        if settings:
            Path("saved.toml").write_bytes(to_toml(settings).encode())
            assert config_settings("saved.toml") == settings
