from torch import nn


class Bag(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed, self.out = nn.EmbeddingBag(64, width), nn.Linear(width, 2)

    def forward(self, words, offsets):
        return self.out(self.embed(words, offsets))
