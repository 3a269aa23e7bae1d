"""Your own Hydra app, model and tensors, batched by batchloom's config groups.

python app.py
python app.py data/sampler=token_budget data.sampler.max_tokens=512
"""

import hydra
import lightning
import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor, nn
from torchmetrics.classification import BinaryAccuracy

from batchloom import Ragged


def synthetic_rows(count: int) -> dict[str, Ragged | Tensor]:
    """Sequences of ids from 1 to 19. The label says whether a sequence holds a 7."""
    sequences = [torch.randint(1, 20, (length,)) for length in torch.randint(1, 30, (count,)).tolist()]
    return {"tokens": Ragged.from_sequences(sequences), "label": torch.tensor([float(7 in s) for s in sequences])}


class Finder(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.lr = lr
        self.embed = nn.EmbeddingBag(20, 8, mode="max", padding_idx=0)
        self.score = nn.Linear(8, 1)
        self.accuracy = BinaryAccuracy()

    def forward(self, tokens: Tensor) -> Tensor:
        return self.score(self.embed(tokens)).squeeze(1)

    def training_step(self, batch: dict[str, Tensor], batch_idx: int) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(batch["tokens"]), batch["label"])

    def test_step(self, batch: dict[str, Tensor], batch_idx: int) -> None:
        self.accuracy.update(self(batch["tokens"]).sigmoid(), batch["label"])
        self.log("accuracy", self.accuracy, batch_size=len(batch["label"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.lr)


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    lightning.seed_everything(0)
    datamodule = instantiate(config.data, train=synthetic_rows(2000), test=synthetic_rows(500))
    model = Finder(config.lr)
    trainer = lightning.Trainer(max_epochs=config.epochs, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, datamodule=datamodule)
    (result,) = trainer.test(model, datamodule=datamodule, verbose=False)
    print(f"accuracy {result['accuracy']:.3f}")


if __name__ == "__main__":
    main()
