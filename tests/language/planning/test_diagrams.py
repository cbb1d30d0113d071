from chordal.language.planning.diagrams import dot, mermaid
from chordal.language.planning.planner import plan_document
from support.documents import data, decision, document, edge, gives, loop, node, takes

PLAN = plan_document(
    document(
        node("end", gives(), impl='"]; <b>x</b>\n\\'),
        *(
            decision("pick", "each", "use", test="1 < 2"),
            loop("each", "body"),
            node("body"),
            node("use", takes()),
        ),
        *(node("fix"), node("undo"), data("end", "use"), edge("use", "fix", "error")),
        *(edge("use", "undo", "compensation"), edge("end", "pick", "dependency")),
    )
).plan


def test_mermaid_shows_every_relationship_and_keeps_text_as_text():
    lines = [line.strip() for line in mermaid(PLAN).splitlines()]
    assert lines[1] == 'n0_0["end<br/>#34;#93;#59; #60;b#62;x#60;#47;b#62; #92;"]'
    assert lines[8:] == [
        'n0_0 -.->|"after"| n0_1',
        'n0_1 -->|"#36;#123;1 #60; 2#125;"| n0_2',
        'n0_1 -->|"otherwise"| n0_4',
        'n0_2 -.->|"repeats"| n0_3',
        'n0_0 ==>|"v to x"| n0_4',
        'n0_4 -.->|"on error"| n0_5',
        'n0_4 -.->|"undone by"| n0_6',
    ]


def test_dot_shows_every_relationship_and_keeps_text_as_text():
    drawing = dot(PLAN)
    assert r'n0_0 [label="end\n\"]; <b>x</b> \\", shape=box];' in drawing
    assert drawing.count(" -> ") == 7
