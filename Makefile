.PHONY: demo test lint benchmark

demo:
	@bash ci/demo.sh $(ARGS)

test:
	@bash ci/test.sh

lint:
	@bash ci/lint.sh

benchmark:
	@bash ci/benchmark.sh $(ARGS)
