from hypothesis import example, given
from hypothesis import strategies as st

from mm_models.generation.answer_text import AnswerText

TEXTS = st.text("ab \né猫", max_size=12)


@example(" a b", [" "], 1)
@given(TEXTS, st.lists(st.text("ab \n猫", min_size=1, max_size=3), max_size=1), st.integers(1, 3))
def test_pieces_add_up_to_the_stripped_text_before_the_stop_string(text, stops, token_bytes):
    encoded = text.encode()
    tokens = [encoded[start : start + token_bytes] for start in range(0, len(encoded), token_bytes)]
    answer = AnswerText(lambda ids: b"".join(tokens[i] for i in ids).decode(errors="replace"), stops)
    pieces = [answer.add(index) for index in range(len(tokens)) if not answer.stopped]
    pieces.append(answer.finish())
    text = text.lstrip()  # the space that opens an answer is never shown, so it stops nothing
    assert "".join(pieces) == answer.text == (text.partition(stops[0])[0] if stops else text).strip()
    assert answer.stopped == any(stop in text for stop in stops)
