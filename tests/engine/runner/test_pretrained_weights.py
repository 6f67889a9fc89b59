import shutil

import pytest
import torch

from irvg_mm.apis.train import evaluate, train
from irvg_mm.errors import InputError


def test_checkpoint_replaces_pretrained_files_in_resume_test_and_finetuning(
    make_tiny_config, bert_directory, tmp_path
):
    def make_config(name, tower='bert', **options):
        config = make_tiny_config(tmp_path / name, **{'train_cfg.max_epochs': 1} | options)
        config.model.text_encoder = dict(type='BertTextEncoder', pretrained=str(tmp_path / tower))
        return config

    shutil.copytree(bert_directory, tmp_path / 'bert')
    metrics, checkpoint_path = train(make_config('work')).test(), tmp_path / 'work/epoch_1.pth'
    shutil.rmtree(tmp_path / 'bert')
    assert evaluate(make_config('test'), checkpoint_path) == metrics
    resumed = train(make_config('work', 'moved', resume='auto', **{'train_cfg.max_epochs': 2}))
    assert resumed.iter == 6
    zero_lr = {'load_from': str(checkpoint_path), 'optim_wrapper.optimizer.lr': 0.0}
    name = 'network.text_encoder.model.embeddings.word_embeddings.weight'
    weights = train(make_config('tuned', **zero_lr)).model.state_dict()
    assert weights[name].equal(torch.load(checkpoint_path)['state_dict'][name])
    with pytest.raises(InputError, match='another'):  # a tower that the checkpoint does not contain
        train(make_config('tuned', 'another', **zero_lr))
