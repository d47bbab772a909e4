//! What the assertions in torch's CUDA kernels mean.

/// In a kernel's message, this text is followed by the thread's position and then by the assertion.
pub const OPENING: &str = "block: [";

const LABEL: (&str, &str) = (
    "a class label is out of range: the loss takes 0 to the number of classes minus 1",
    "compare `labels.min()` and `labels.max()` with the size of the last layer; mark padding with the loss's \
     `ignore_index` (-100)",
);

const EMBEDDING: (&str, &str) = (
    "an index is out of range in an embedding or `index_select`: a token id outside the vocabulary, or a \
     sequence longer than the model's positions",
    "compare `input_ids.max()` with `num_embeddings`; after adding tokens, call `resize_token_embeddings`; \
     truncate long inputs",
);

const INDEX: (&str, &str) = (
    "an index is out of range in tensor indexing, `gather`, `scatter` or an embedding",
    "compare the smallest and the largest index with the size of that dimension; run the same step on the \
     CPU to see the bad value",
);

const PROBABILITY: (&str, &str) = (
    "binary cross entropy got a value that is NaN or outside 0 to 1",
    "use `BCEWithLogitsLoss` on raw outputs, keep targets within 0 to 1, and look for NaN in the model's output",
);

const SAMPLING: (&str, &str) = (
    "sampling got probabilities that are NaN, infinite, negative or all zero",
    "look for NaN in the logits: use bf16 or fp32 instead of fp16, and a temperature above 0",
);

const MEANINGS: &[(&str, (&str, &str))] = &[
    ("n_classes", LABEL),
    ("srcSelectDimSize", EMBEDDING),
    ("out of bounds", INDEX),
    ("indexValue", INDEX),
    ("dstAddDimSize", INDEX),
    ("input_val", PROBABILITY),
    ("target_val", PROBABILITY),
    ("input >= 0", PROBABILITY),
    ("probability tensor", SAMPLING),
    ("multinomial", SAMPLING),
];

pub struct Assertion {
    /// The line, without the kernel's path and the thread's position.
    pub quote: String,
    /// The cause and the hint.
    pub meaning: Option<(&'static str, &'static str)>,
}

/// Reads the assertion that `text` starts with, which may be wrapped over several lines.
pub fn read(text: &str) -> Option<Assertion> {
    let text = text.replace('\n', " ");
    let (place, thread) = text.split_once(OPENING)?;
    let assertion = thread[thread.find("Assertion")?..].split(" fail").next()?;
    let file = place.split([' ', '/']).find(|word| word.contains(".cu") || word.contains(".py:"));
    let without_spaces = assertion.replace(' ', "");
    let meaning = MEANINGS.iter().find(|(words, _)| without_spaces.contains(&words.replace(' ', "")));
    Some(Assertion {
        quote: format!("{} {assertion} failed", file.unwrap_or_default()).trim().to_owned(),
        meaning: meaning.map(|(_, meaning)| *meaning),
    })
}
