.PHONY: demo test test-gpu test-small-gpu sweep lint benchmark

demo:
	@bash ci/demo.sh $(ARGS)

test:
	@bash ci/test.sh

test-gpu:
	@bash ci/test_gpu.sh

test-small-gpu:
	@bash ci/test_small_gpu.sh

sweep:
	@bash ci/sweep.sh $(ARGS)

lint:
	@bash ci/lint.sh

benchmark:
	@bash ci/benchmark.sh $(ARGS)
