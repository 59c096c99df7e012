/* The published patterns that split text into words, spelled exactly as tokenizer.json has them. */
#ifndef CS_TOKENIZER_WORD_PATTERNS_H
#define CS_TOKENIZER_WORD_PATTERNS_H

#define CONTRACTIONS "'s|'t|'re|'ve|'m|'ll|'d"
#define WORD_PREFIX "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s+(?!\\S)|\\s+"
#define GPT2_WORDS CONTRACTIONS "| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|" SPACES
#define WORDS_WITH_NUMBERS(numbers)                                                                \
    "(?i:" CONTRACTIONS ")|" WORD_PREFIX "\\p{L}+|" numbers                                        \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|" SPACES
#define LLAMA3_WORDS WORDS_WITH_NUMBERS("\\p{N}{1,3}")
#define QWEN2_WORDS WORDS_WITH_NUMBERS("\\p{N}")
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define TEKKEN_WORDS                                                                               \
    WORD_PREFIX UPPER "*" LOWER "+|" WORD_PREFIX UPPER "+" LOWER                                   \
                      "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|" SPACES

/* No match of the patterns above holds two characters that this one matches. They never look
 * behind, and look ahead only after white space, so each side of a seam splits by itself. */
#define WORD_SEAM "\\p{L}[^\\p{L}\\p{M}]|\\p{N}[^\\p{N}]|\\S "

#endif
