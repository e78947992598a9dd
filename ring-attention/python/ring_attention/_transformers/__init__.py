"""Context parallelism for the language models of `transformers`."""
