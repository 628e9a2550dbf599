"""Train a tiny speech model on packed batches. It takes the voice from another recording of the same speaker.

    python examples/prompted_speech.py playground

It first writes toy recordings to that folder, in which each frame is the speaker's voice plus the sound of a letter.
"""

import sys
from pathlib import Path

import torch

import loaders
import wds_tools

CHANNELS = 8
LETTERS = 20


def write_recordings(dest: Path) -> None:
    voices = torch.randn(12, CHANNELS)
    sounds = torch.randn(LETTERS, CHANNELS) / 4
    with wds_tools.DatasetWriter(dest, time_axis={"audio": "0:rate=25", "text": 0}, overwrite=True) as writer:
        for number in range(96):
            speaker = number % len(voices)
            text = torch.randint(LETTERS, (10 + number % 40,))
            writer.write(number, {"audio": voices[speaker] + sounds[text], "text": text}, {"speaker": speaker})


def main(folder: Path) -> None:
    torch.manual_seed(0)
    write_recordings(folder / "speech")
    prompt = loaders.parts.Partner(loaders.Windows(25, tensors=["audio"]), same="speaker")
    recipe = loaders.Windows(add={"prompt": prompt}, count=["prompt"])
    dataset = loaders.ShardDataset(folder / "speech", recipe, pack=True, max_tokens=400, batch_size=32)
    loader = loaders.Loader(dataset)

    letters = torch.nn.Embedding(LETTERS, CHANNELS)
    optimizer = torch.optim.Adam(letters.parameters(), 0.05)
    for epoch in range(8):
        losses = []
        for batch in loader:
            # A transformer would take each prompt and its recording end to end, as batch["cu_seqlens"] counts them.
            voices = [prompt.mean(dim=0) for prompt in batch["prompt.audio"]]
            predicted = [voice + letters(text) for voice, text in zip(voices, batch["text"], strict=True)]
            loss = (torch.cat(predicted) - torch.cat(batch["audio"])).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        print(f"epoch {epoch}: loss {sum(losses) / len(losses):.5f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
