import pytest

from ftlaunch.config.compose import load_config
from ftlaunch.launch.preflight import check_recipe, load_recipe
from tests.driving import events, ftlaunch, losses, train

SOURCE = """
import torch
from transformers import Trainer, TrainerCallback
from ftlaunch.compute.scoring import padded_batch
from ftlaunch.data.store import IGNORE_INDEX
from ftlaunch.recipes.dpo import DpoRecipe
from ftlaunch.recipes.sft import SftRecipe
from ftlaunch.training.recipe import Item, Recipe

class Doubled(DpoRecipe):
    def loss(self, model, pairs):
        return 2 * super().loss(model, pairs)

class OwnLoss(SftRecipe):
    def loss(self, model, examples):
        return super().loss(model, examples)

class OwnOptimizer(SftRecipe):
    def create_optimizer(self):
        pass

class Frozen(Trainer):
    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD([each for each in self.model.parameters() if each.requires_grad], lr=0)

class Counting(TrainerCallback):
    def __init__(self, recipe):
        self.recipe = recipe

    def on_step_end(self, args, state, control, **_):
        self.recipe.scale += 1

class AsIn010(Recipe):
    trainer_class = Frozen

    @classmethod
    def build(cls, parts, arguments):
        recipe = super().build(parts, arguments)
        recipe.scale = 3
        recipe.trainer.add_callback(Counting(recipe))
        return recipe

    def items(self, examples, rows):
        return [Item(examples[row], int(examples.lengths[row]), weight=1) for row in rows]

    def share_of_step(self, step, rows):
        self.step_result.values["seen"] = self.state.global_step
        return super().share_of_step(step, rows)

    def loss(self, model, values):
        assert all(IGNORE_INDEX in each.labels for each in values)
        self.sums["scale"] += self.scale * len(values)
        batch = padded_batch([each.input_ids for each in values], [each.labels for each in values], self.args.device)
        return -model(**batch, fused_lm_head=True).log_probs.sum()
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(SOURCE)
    return tmp_path / "mine.py"


@pytest.mark.parametrize(
    ("words", "level", "fix"),
    [
        (["trainer=ftlaunch.recipes.dpo:DpoRecipe"], "error", "set task=dpo"),
        (["trainer=MINE:Doubled"], "error", "set task=dpo"),
        (["task=dpo"], "error", "use recipe=dpo"),
        (["recipe=dpo", "trainer=MINE:OwnLoss"], "warning", "declare `task`"),
        (["trainer=MINE:OwnOptimizer"], "error", "`trainer_class`"),
        (["trainer_args.dataloader_num_workers=4", "trainer_args.logging_steps=1"], "warning", "leave that out"),
    ],
)
def test_what_would_silently_not_happen_is_said(mine, words, level, fix):
    config = load_config([word.replace("MINE", str(mine)) for word in words])
    (finding,) = check_recipe(load_recipe(config), config)
    assert finding.level == level and fix in finding.fix


@pytest.mark.release
def test_a_dpo_subclass_trains_on_pairs_or_not_at_all(job, mine, tmp_path):
    words = [*job, f"trainer={mine}:Doubled", "train.max_steps=1"]
    assert "set task=dpo" in ftlaunch(*words, f"run.dir={tmp_path / 'run'}", expect=2).stderr
    assert losses(train(tmp_path / "run", *words, "task=dpo")) == pytest.approx([2 * 0.693147], abs=1e-5)


def test_a_recipe_with_the_names_of_0_1_0_and_an_optimizer_of_its_own(job, mine, tmp_path):
    run = train(tmp_path / "run", *job, f"trainer={mine}:AsIn010", "train.max_steps=3")
    assert (losses(run, "seen"), losses(run, "scale")) == ([0, 1, 2], [3, 4, 5])
    before, after = events(run, "eval")
    assert (before["loss"], before["scale"], after["scale"]) == (after["loss"], 3, 6)
