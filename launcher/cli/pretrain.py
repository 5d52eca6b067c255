from launcher.cli import train


def main(words: list[str]) -> int:
    return train.main(words, task="pretrain")
