import itertools

import torch
from safetensors.torch import load_file

from quickdit.demo import MODEL_PATH, prompts, scenes, train
from quickdit.tests.support.judge import describe


def test_training_pictures_show_what_their_captions_say():
    choices = torch.cartesian_prod(*(torch.arange(len(words)) for words in prompts.CHOICES))
    pictures = scenes.render(choices, torch.full((len(choices), 2), 0.1), torch.full((len(choices),), 0.25))
    assert [describe(picture) for picture in pictures] == list(itertools.product(*prompts.CHOICES))


def test_the_script_trains_the_model_that_ships():
    model = train.build_model()
    batches = [scenes.random_batch(4, edit, torch.device("cpu")) for edit in (False, True)]
    untrained = [train.flow_matching_loss(model, batch).item() for batch in batches]
    model.load_state_dict(load_file(MODEL_PATH))
    trained = [train.flow_matching_loss(model, batch).item() for batch in batches]
    assert max(trained) < min(untrained) / 10
