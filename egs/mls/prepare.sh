#!/usr/bin/env bash
# Prepare Multilingual LibriSpeech for training. --stage and --stop-stage choose the stages, and --help lists all flags.
# Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from the root of the checkout:
#   python -m local mls lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
export PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}"

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage, $data_dir and $download_dir.
declare stage stop_stage
settings=$(python -m local mls settings "$@")
eval "$settings"

if [ "$stage" -le 0 ] && [ "$stop_stage" -ge 0 ]; then
  log "Stage 0: download"
  # download/ gets one --language, as Opus or with --opus false as FLAC, unless you give --corpus-dir.
  python -m local mls download "$@"
fi

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # local/mls.py takes the corpus's own train, dev and test sets.
  python -m local mls manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets log mel spectrograms of 128 bins every 10 ms, and lhotse's cuts.
  python -m local mls features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_char/ gets the alphabet of the training transcripts (tokens.txt), the words
  # (words.txt), and the lexicon L, which spells each word. P, a bigram of the letters, is used
  # only with --loss mmi.
  python -m local mls lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_char/lm.arpa is a Kneser-Ney trigram of the training transcripts, without the tuning
  # and test sentences, and G.fst is its FST. --lm-text or --lm-arpa gives another source.
  python -m local mls lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_char/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  python -m local mls graph "$@"
fi
