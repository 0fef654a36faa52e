import pytest

from asrkit.corpus.checking.check import ImportConfig, check_corpus


@pytest.fixture
def checked(tmp_path_factory):
    def check(path, normalizer=None, lexicon=None, lm=None, **settings):
        return check_corpus(
            path, ImportConfig(**settings), tmp_path_factory.mktemp("work"), normalizer, lexicon, lm
        )

    return check
