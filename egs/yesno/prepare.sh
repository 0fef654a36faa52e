#!/usr/bin/env bash
# Prepare yesno for training. --stage and --stop-stage choose the stages, and --help lists all flags.
# Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from the root of the checkout:
#   python -m local yesno lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
export PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}"

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage, $data_dir and $download_dir.
declare stage stop_stage
settings=$(python -m local yesno settings "$@")
eval "$settings"

if [ "$stage" -le 0 ] && [ "$stop_stage" -ge 0 ]; then
  log "Stage 0: download"
  # download/waves_yesno/ gets the 60 recordings, unless you give --corpus-dir.
  python -m local yesno download "$@"
fi

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # local/yesno.py reads each transcript off its file's name. Every second file is for testing.
  python -m local yesno manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets 40 log mel filterbanks every 10 ms, at 8 kHz, and lhotse's cuts.
  python -m local yesno features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_phone/ gets tokens.txt, words.txt, and the FST L of conf/lexicon.txt.
  # P is a bigram of the phones in the training transcripts, and makes LF-MMI's denominator.
  python -m local yesno lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_phone/lm.arpa is a unigram of YES and NO, and G.fst is its FST.
  python -m local yesno lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_phone/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  python -m local yesno graph "$@"
fi
