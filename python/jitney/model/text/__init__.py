"""What `jitney prepare` puts round a model of token ids, so that it takes text."""
