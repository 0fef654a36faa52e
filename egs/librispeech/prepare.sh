#!/usr/bin/env bash
# Prepare LibriSpeech for training. --stage and --stop-stage choose the stages, and --help lists all flags.
# Each stage rebuilds only what is stale, so the script is safe to kill and to run again.
#
# data/ stores the flags, so a stage's command also runs by hand, from the root of the checkout:
#   python -m local librispeech lang
# To add a stage of your own, copy one of the blocks below.
set -euo pipefail
# shellcheck source=tools/env.sh
. "$(dirname "$0")/../../tools/env.sh"
export PYTHONPATH="$ASRKIT_ROOT${PYTHONPATH:+:$PYTHONPATH}"

log() { echo "$*"; }

# Read the flags and conf/prepare.yaml. This sets $stage, $stop_stage, $data_dir and $download_dir.
declare stage stop_stage
settings=$(python -m local librispeech settings "$@")
eval "$settings"

if [ "$stage" -le 0 ] && [ "$stop_stage" -ge 0 ]; then
  log "Stage 0: download"
  # download/ gets the audio (--size mini, 100 or 960), the lexicon and the pruned trigram from
  # OpenSLR. Downloads resume and are checksummed. What you give as --corpus-dir, --lexicon or
  # --lm-arpa is not downloaded.
  python -m local librispeech download "$@"
fi

if [ "$stage" -le 1 ] && [ "$stop_stage" -ge 1 ]; then
  log "Stage 1: manifests"
  # data/manifests/ gets lhotse's recordings and supervisions for each set.
  # data/corpus.json says which sets are for training, tuning (dev-*) and testing.
  # The corpus's layout is read by local/librispeech.py.
  python -m local librispeech manifests "$@"
fi

if [ "$stage" -le 2 ] && [ "$stop_stage" -ge 2 ]; then
  log "Stage 2: features"
  # data/features/ gets 80 log mel filterbanks every 10 ms, and lhotse's cuts. The speed copies
  # at 0.9 and 1.1 are computed when a batch is read, unless you give --speed-copies stored.
  python -m local librispeech features "$@"
fi

if [ "$stage" -le 3 ] && [ "$stop_stage" -ge 3 ]; then
  log "Stage 3: tokens, the lexicon L and the token LM P"
  # data/lang_phone/ gets tokens.txt, words.txt, the lexicon, and its FST L with optional silence.
  # A G2P model, trained on the lexicon, pronounces the words that the lexicon lacks.
  # P is a bigram of the phones in the training transcripts, and makes LF-MMI's denominator.
  # --tokens phone,char,bpe_500 makes a lang_*/ folder for each token set.
  python -m local librispeech lang "$@"
fi

if [ "$stage" -le 4 ] && [ "$stop_stage" -ge 4 ]; then
  log "Stage 4: the word LM G"
  # data/lang_phone/G.fst is the downloaded ARPA file as an FST over words.txt, with #0 on its
  # back-off arcs. With --lm-text, a Kneser-Ney LM is estimated from that text instead.
  python -m local librispeech lm "$@"
fi

if [ "$stage" -le 5 ] && [ "$stop_stage" -ge 5 ]; then
  log "Stage 5: the decoding graph LG"
  # data/lang_phone/LG.npz is L composed with G. The search applies the CTC topology H as it
  # goes, so no HLG is stored.
  python -m local librispeech graph "$@"
fi
