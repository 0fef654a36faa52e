"""Settings in the forms that earlier releases stored, where tests/releases has no example."""

import json

from asrkit.core.flags import parse_settings
from asrkit.recipe.prepare.config import PrepareConfig
from tests.variants import write


def test_the_flags_in_prepare_flags_json_hold_until_their_line_is_edited(tmp_path):
    flags = {
        "add_words": {"paths": ["words.txt"], "conf": [None]},
        "lm_order": {"value": "4", "conf": ["2"]},
        "p_order": {"value": "4", "conf": ["2"]},
        "tokens": {"value": "char,phone", "conf": [None]},
    }
    (tmp_path / "data").mkdir()
    write(tmp_path / "data" / "prepare_flags.json", json.dumps(flags))
    conf = write(tmp_path / "prepare.yaml", "lm_order: 2\np_order: 3\n")
    config = parse_settings(PrepareConfig, [], {"data_dir": tmp_path / "data"}, conf)
    assert (config.lm_order, config.p_order, config.tokens) == (4, 3, ("char", "phone"))
    assert config.add_words == tmp_path / "words.txt"
