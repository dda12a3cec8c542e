"""Made-up GLM-5 models and their tokenizer, for the tests, the benchmarks and the demo."""
