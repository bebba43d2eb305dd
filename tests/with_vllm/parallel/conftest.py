import os

collect_ignore_glob = [] if os.environ.get("VLLM_SERVES") else ["test_serving_*.py"]
