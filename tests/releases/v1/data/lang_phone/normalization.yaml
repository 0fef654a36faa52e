# How text is normalised in transcripts, LM text, the lexicon and scoring.
# After a change, run prepare.sh again.

# First, whole words or phrases are replaced, whatever their case: ["Mr. -> mister", "& -> and", "uh ->"]
substitutions: []
marks: keep  # such as [noise] and <laugh>: keep (as words), remove or unknown (<UNK>)
case: upper  # upper, lower or keep
turkish: false  # true pairs I with ı and İ with i
punctuation: strip  # strip (it becomes a space) or keep
apostrophes: inside  # when stripping: inside (keep those within words), keep, remove or split
digits: keep  # keep, or unknown: a word with a digit becomes <UNK>
unspaced: keep  # split makes each character of Chinese, Japanese or Thai a word; or keep
