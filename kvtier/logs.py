"""One log format for every process. Prompts, keys and salts never go to a log."""

import logging


def start_logging(process: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    for package in ("kvtier", "kvtier_workers", "kvtier_router", "kvtier_tools", "__main__"):
        logging.getLogger(package).setLevel(logging.INFO)
