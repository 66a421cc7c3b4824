import os

os.environ["VLLM_TARGET_DEVICE"] = "cpu"  # read when vLLM is imported
os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
