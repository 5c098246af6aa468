import pytest

from tests.support.mixin_runs import PARALLEL, STOCK, save_model


@pytest.fixture(scope="package", autouse=True)
def _close_ranks():
    yield
    PARALLEL.close()
    STOCK.close()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True, attention_bias=True)


@pytest.fixture(scope="session")
def mixtral(tmp_path_factory):
    fields = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.1, "intermediate_size": 48}
    return save_model(tmp_path_factory.mktemp("mixtral"), model_type="mixtral", **fields)
