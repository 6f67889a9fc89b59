import numpy as np
import pytest
import torch

SHORT_QUERY = 'a dot', (0.1, 0.2, 0.5, 0.8)
LONG_QUERY = 'the small square above the large red circle on the left', None
MIXED_SIZE_IMAGES = [
    ((96, 50), [LONG_QUERY, SHORT_QUERY]),
    ((30, 96), [SHORT_QUERY]),
    ((96, 90), [LONG_QUERY]),
    ((96, 60), [SHORT_QUERY]),
]
IRVG_PLUS_OPTIONS = {'decoder.queries': dict(type='PeakQueries'), 'decoder.presence': 'none'}


@pytest.mark.slow
def test_network_compiles_to_few_full_graphs_with_equal_predictions(
    build_model, make_batch, predict_candidates
):
    model, graphs = build_model(**IRVG_PLUS_OPTIONS), []
    batches = [make_batch(((96, 50), [SHORT_QUERY] * count)) for count in (3, 4)]
    batches.append(make_batch(*MIXED_SIZE_IMAGES))
    expected = [predict_candidates(model, batch) for batch in batches]
    names = list(model.state_dict())
    torch.compiler.reset()
    model.compile_network(
        {'backend': lambda graph, _: graphs.append(graph) or graph, 'fullgraph': True}
    )
    model.uses_cuda_graphs = True
    for batch, expected_rows, graph_count in zip(batches, expected, (2, 2, 4), strict=True):
        np.testing.assert_allclose(predict_candidates(model, batch), expected_rows, atol=1e-3)
        assert len(graphs) == graph_count
    assert list(model.state_dict()) == names
