# The rules for the text of transcripts, the LM, the lexicon and scoring.
# After a change, run prepare.sh again.

# First, characters are replaced, even inside words: ["ё -> е", "ﬁ -> fi", "_ -> U+0020"]
characters: []
# Then whole words or phrases are replaced, whatever their case: ["Mr. -> mister", "& -> and", "uh ->"]
substitutions: []
marks: keep  # such as [noise] and <laugh>: keep (as words), remove or unknown (<UNK>)
case: upper  # upper, lower or keep
turkish: false  # true pairs I with ı and İ with i
punctuation: strip  # strip (it becomes a space) or keep
word_boundaries: unicode  # when stripping: unicode (col·lecció and 3.5 are words) or punctuation
apostrophes: inside  # when stripping: inside (keep those within words), keep, remove or split
digits: keep  # keep, or unknown: a word with a digit becomes <UNK>
unspaced: keep  # split makes each character of Chinese, Japanese or Thai a word; or keep
