import pytest
import torch

import cnf
from tests.flows import FIXED, mlp, points
from tests.oracle import assert_close, assert_same_gradients


@pytest.mark.parametrize("cell", ["gru", "lstm"])
@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("cut", [0, 2, 5])
def test_two_chunks_give_the_density_and_gradients_of_the_whole(cell, checkpoint, cut):
    encoder = cnf.SequenceEncoder(2, 4, cell=cell, checkpoint=checkpoint).double()
    flow = cnf.CNF(mlp(2, context_dim=4), 2, solver=FIXED)
    sequence, following = points(3, 5, 2).requires_grad_(), points(3, 2)

    def log_prob(*chunks):
        total, carry = 0, None
        for chunk in chunks:
            contexts, _ = encoder.contexts(chunk, carry)
            last, carry = encoder(chunk, carry)
            total = total + flow.log_prob(chunk, context=contexts).sum(1)
        return total + flow.log_prob(following, context=last)

    whole, chunked = log_prob(sequence), log_prob(sequence[:, :cut], sequence[:, cut:])
    assert_close(chunked, whole)
    tensors = [sequence, *encoder.parameters(), *flow.parameters()]
    assert_same_gradients(chunked.sum(), whole.sum(), tensors)


@pytest.mark.parametrize(("cell", "peer"), [("gru", torch.nn.GRU), ("lstm", torch.nn.LSTM)])
def test_contexts_are_torchs_recurrent_outputs_one_step_late(cell, peer):
    encoder, peer = (
        cnf.SequenceEncoder(2, 4, cell=cell).double(),
        peer(2, 4, batch_first=True).double(),
    )
    peer.load_state_dict({f"{name}_l0": value for name, value in encoder.cell.state_dict().items()})
    sequence = points(3, 5, 2)
    outputs, contexts = peer(sequence)[0], encoder.contexts(sequence)[0]
    assert_close(contexts[:, 1:], outputs[:, :-1])
    assert not contexts[:, 0].any()
    assert_close(encoder(sequence[0])[0], outputs[0, -1])


def test_a_carry_from_other_sequences_is_refused():
    encoder = cnf.SequenceEncoder(2, 4)
    with pytest.raises(ValueError, match="carry has shapes"):
        encoder(torch.zeros(3, 5, 2), encoder(torch.zeros(2, 5, 2))[1])
