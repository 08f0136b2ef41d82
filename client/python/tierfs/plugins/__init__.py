"""Storage back ends for SGLang, vLLM and TransferQueue. Each module imports its own framework."""
