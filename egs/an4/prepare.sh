#!/usr/bin/env bash
# Prepare AN4 for training. --stage and --stop-stage choose the stages, and --help lists all flags.
# Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from the root of the checkout:
#   python -m local an4 lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
export PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}"

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage, $data_dir and $download_dir.
declare stage stop_stage
settings=$(python -m local an4 settings "$@")
eval "$settings"

if [ "$stage" -le 0 ] && [ "$stop_stage" -ge 0 ]; then
  log "Stage 0: download"
  # download/an4/ gets the audio, the transcripts and the lexicon, unless you give --corpus-dir.
  python -m local an4 download "$@"
fi

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # local/an4.py holds out 6 of the 74 training speakers for tuning.
  python -m local an4 manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets 80 log mel filterbanks every 10 ms, and lhotse's cuts. The speed copies
  # at 0.9 and 1.1 are computed when a batch is read, unless you give --speed-copies stored.
  python -m local an4 features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_phone/ gets tokens.txt, words.txt, AN4's lexicon, and its FST L with optional silence.
  # P is a bigram of the phones in the training transcripts, and makes LF-MMI's denominator.
  python -m local an4 lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_phone/lm.arpa is a Kneser-Ney trigram of the training transcripts, without the tuning
  # and test sentences, and G.fst is its FST. --lm-text or --lm-arpa gives another source.
  python -m local an4 lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_phone/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  python -m local an4 graph "$@"
fi
