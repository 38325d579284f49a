from hypothesis import given
from hypothesis import strategies as st

from tokenloom.runtime.prefix_tree import PrefixTree, common_length, pack

TOKENS = st.lists(st.sampled_from([0, 1, 256]), max_size=8)


@given(TOKENS, TOKENS)
def test_common_length_counts_whole_tokens(one, other):
    expected = max(n for n in range(min(len(one), len(other)) + 1) if one[:n] == other[:n])
    assert common_length(pack(one), pack(other)) == expected


@given(
    st.lists(
        st.tuples(st.sampled_from([b"a", b"b"]), TOKENS, st.integers(0, 2), st.integers(0, 4))
    ),
    st.randoms(use_true_random=False),
)
def test_the_tree_agrees_with_a_plain_list(entries, rng):
    tree, held = PrefixTree(), []

    def holders_of(salt, prefix):
        n = len(prefix)
        return {h for (s, t, h, start), _ in held if s == salt and t[:n] == prefix and n > start}

    def check():
        for salt, tokens, _, _ in entries:
            path = tree.match(salt, pack(tokens))
            for n in range(1, len(tokens) + 1):
                found = next((set(holders) for end, holders in path if end >= n), set())
                assert found == holders_of(salt, tokens[:n])
        prefixes = {(s, *t[:n]) for (s, t, _, a), _ in held for n in range(a + 1, len(t) + 1)}
        assert tree.held_tokens == len(prefixes)

    def remove_one():
        (_, _, holder, start), node = held.pop(rng.randrange(len(held)))
        tree.remove(node, holder, start)
        check()

    for salt, tokens, holder, start in entries:
        start = min(start, len(tokens))
        held.append(((salt, tokens, holder, start), tree.add(salt, pack(tokens), holder, start)))
        check()
        if rng.random() < 0.4:
            remove_one()
    while held:
        remove_one()
    assert not tree
