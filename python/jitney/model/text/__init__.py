"""Models that take text: the stored tokenizer, and what `jitney prepare` puts round a model."""
