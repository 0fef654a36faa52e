#!/usr/bin/env bash
# Prepare VCTK for training. --stage and --stop-stage choose the stages, and --help lists all flags.
# Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from the root of the checkout:
#   python -m local vctk lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
export PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}"

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage, $data_dir and $download_dir.
declare stage stop_stage
settings=$(python -m local vctk settings "$@")
eval "$settings"

if [ "$stage" -le 0 ] && [ "$stop_stage" -ge 0 ]; then
  log "Stage 0: download"
  # download/ gets release 0.92, unless you give --corpus-dir.
  python -m local vctk download "$@"
fi

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # VCTK has no official split, so local/vctk.py holds out speakers for tuning and testing.
  python -m local vctk manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets 20 MFCCs every 10 ms, from audio resampled to 16 kHz, and lhotse's cuts.
  python -m local vctk features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_char/ gets the alphabet of the training transcripts (tokens.txt), the words
  # (words.txt), and the lexicon L, which spells each word. P, a bigram of the letters, is used
  # only with --loss mmi.
  python -m local vctk lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_char/lm.arpa is a Kneser-Ney trigram of the training transcripts, without the tuning
  # and test sentences, and G.fst is its FST. --lm-text or --lm-arpa gives another source.
  python -m local vctk lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_char/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  python -m local vctk graph "$@"
fi
