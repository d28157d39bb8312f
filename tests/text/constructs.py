"""Pieces of chat templates, which must give the same text here as in transformers."""

# A line is a case, and some characters are here because they look like others.
# ruff: noqa: E501, RUF001

TEXTS = [
    "",
    " ",
    "a",
    "  one two\tthree \n four  ",
    "<think>\nWhy?\n</think>\n\nBecause. </think>!",
    "a,b,,c,aaa",
    "they're bill's-friends (from the UK) 3rd",
    "Title Case Words",
    "UPPER 1",
    "_name9",
    "é中🦀 naïve ß ǅǆ ﬁ İı ẞ",
    "ΟΔΟΣ ΑΣ'Α Σ",
    "\x1c\x85\xa0 x\x1f\u2003",
    "one\r\ntwo\rthree\x0bfour\u2028\n\nsix\n",
    '\x00\x7f\xad\u200b\ue000\U000e0001 \\ "it\'s"',
    "-42",
    " 1_000 ",
    "+3.75e1",
    "0x1F",
    "²③",
    "三½Ⅷ",
    "कि",
    "<b class='x'>a &amp; b</b> <!-- c --> &eacute;/~?=",
    "A well-known, state-of-the-art line--with a dash, and an extraordinarily-long-word in it.\n\n  Next  one ",
]

# Each is printed for each of `TEXTS`, as `s`.
OF_TEXT = """
s.capitalize(), s.casefold(), s.lower(), s.upper(), s.swapcase(), s.title()
s.isalnum(), s.isalpha(), s.isascii(), s.isdecimal(), s.isdigit(), s.isnumeric(), s.isidentifier()
s.islower(), s.isupper(), s.istitle(), s.isprintable(), s.isspace()
s.strip(), s.lstrip(), s.rstrip(), s.strip('a, é'), s.lstrip('\\n<'), s.rstrip(none), s.strip('')
s.center(6), s.center(7, '中'), s.center(-1), s.ljust(5), s.ljust(5, '.'), s.rjust(5, '0'), s.zfill(6)
s.count('a'), s.count(''), s.count('aa', 1), s.count('e', 2, -2), s.count('', 99)
s.find('a'), s.find('a', 3), s.find('', 1), s.find('e', -9, -1), s.find('', 2, 1), s.find(' ', none, 5)
s.rfind('a'), s.rfind('a', 0, 4), s.rfind(''), s.rfind(' ', -99, 99)
(s ~ 'a').index('a'), (s ~ 'aa').index('a', 1), ('a' ~ s).rindex('a'), ('a' ~ s).rindex('a', 0, 3)
s.startswith('a'), s.startswith(('<', ' ')), s.startswith('b', 2), s.startswith('', 1), s.startswith('a', 0, 0)
s.endswith('a'), s.endswith(('!', ' ')), s.endswith('b', 0, 3), s.endswith(()), s.endswith('e', -9, -1)
s.removeprefix('<think>'), s.removeprefix(''), s.removesuffix('a')
s.split(), s.split(none, 1), s.split(maxsplit=0), s.split(','), s.split(',', 2), s.split(sep='aa', maxsplit=-1)
s.rsplit(), s.rsplit(none, 1), s.rsplit('</think>', 1), s.rsplit('aa'), s.rsplit(',', maxsplit=2)
s.split('</think>')[-1].lstrip('\\n'), s.split('</think>')[0].rstrip('\\n').split('<think>')[-1]
s.splitlines(), s.splitlines(true), s.splitlines(keepends=1)
s.partition(' '), s.rpartition('</think>'), s.partition('a')[2]
s.replace('a', 'bb'), s.replace('a', '', 2), s.replace('', '-'), s.replace('a', 'b', 0), s.replace('a', 'b', -1)
s.join(['x', 'y']), '-'.join(s), s.join([]), s.join({'k': 1, 'l': 2})
s.expandtabs(), s.expandtabs(3), s.expandtabs(tabsize=0)
s.translate(s.maketrans('ab', 'é中', ',')), s.translate({97: 'xy', 32: none, 101: 69}), s.maketrans({'a': s})
s.encode() | length, s.encode('UTF-8').decode(), s.encode(encoding='utf8') | length
'{} {}'.format(s, 1), '{1}{0:>4}{{}}'.format(s, none), '{k:*^7.3}'.format(k=s), '{k}'.format_map({'k': s})
'{!r:^9}{!s:3}|{:.2}'.format(s, s, s), '{0[0]}{m.role}'.format([s], m=messages[0]), '%-4.2s|%r' | format(s, s)
s[1:], s[:-1], s[::-1], s[1:5:2], s[-1:], s * 2, 'a' in s, s < 'b', s ~ 1 ~ none ~ true
s | capitalize, s | lower, s | upper, s | title, s | length, s | count, s | reverse, s | list, s | string
s | trim, s | trim('a'), s | trim(chars=' a'), s | center, s | center(width=7)
s | replace('a', 'b'), s | replace('a', 1, 1), s | replace(old='a', new='b', count=2)
s | indent, s | indent(2, true), s | indent('> ', blank=true), s | indent(width=1, first=true, blank=true)
s | truncate(9), s | truncate(9, true), s | truncate(12, false, '…', 0), s | truncate(length=5, leeway=1)
s | striptags, (s ~ ' < 2') | striptags, s | wordcount, s | wordwrap(12), s | wordwrap(5, false), s | wordwrap(7, wrapstring='/', break_on_hyphens=false)
s | int, s | int(7), s | int(base=16), s | float, s | float(default=none)
s | e | string ~ '', s | escape | e ~ '', s | safe | forceescape ~ '', s | urlencode, {s: s, 'k': none} | urlencode
{'a': s, 'b': none, 'c': 1} | xmlattr, {'a': s} | xmlattr(false)
s | tojson, s | tojson(ensure_ascii=true), {s: [s]} | tojson(indent=2), s | default('x', true), s | d('x')
'%s and %5s, %d%%' | format(s, s, 3), '%(k)s' | format(k=s)
s is lower, s is upper, s is in 'banana', s | first is defined, s | last | default('?')
"""

VALUES = """[
    none, absent, true, 0, 1.5, '', 'text', [], [1], (1,), {}, {'a': 1}, messages, messages[1:], [1] + [2], range(2),
    tools, documents, messages[0], {'a': 1}.items(), [1] | select, namespace(a=1), dict(a=1), raise_exception, shout,
]"""
TESTS = (
    "boolean callable defined escaped false float integer iterable mapping none number sequence string true"
)

# Each is printed once.
EXPRESSIONS = """
tools is iterable, tools is iterable and tools | length > 0, documents is sequence
3 is odd, 3 is even, 6 is divisibleby 3, 1 is eq 1.0, 1 is ne 2, 1 is lt 2, 1 is le 1, 2 is gt 1, 1 is ge 2
1 is equalto 1, 1 is lessthan 1, 2 is greaterthan 1, none is sameas none, 0 is sameas false, absent is undefined
'trim' is filter, 'nothing' is filter, 'callable' is test, 'nothing' is test, 1 is in [1], 'a' | e is escaped
none, true, 1.0, 1e15, 1e16, 1.5e300, 0.0001, 0.00001, -0.0, 1 / 3, 7 // 2, -7 % 3, 2 ** 10, (), (1,), {1: [absent]}
messages[1:2], messages[:1] + messages[:1], [1, 2] * 2, [1, 2, 3][::-1], range(3) | list
1e20 | string, [1e-7] | string, none | string, [1e20, none, true] | join(' '), absent | string
table.keys(), table.values(), table.items(), table.items() | list, table.keys() | length, 'b' in table.keys()
table.get('b'), table.get('z'), table.get('z', 0), table.get('z', none), table.get('z', absent) is defined
table.copy(), dict.fromkeys('ab'), table.fromkeys([1], 0), dict(table, z=1), dict([('a', 1)])
numbers.count(1), numbers.index(1), numbers.index(1, 2), numbers.index(1, -2, 9), numbers.copy(), (1, 2).index(2)
numbers[1:].count(1), numbers[1:].index(2), (numbers + [9]).index(9), numbers[1:].copy()
-3 | abs, 2.5 | round, 2.567 | round(2), 2.1 | round(0, 'ceil'), 2.9 | round(method='floor'), 3.9 | int, 3 | float
none | int, [] | int(4), none | float, true | int, 'nan' | int, '11' | int(0, 2)
1 | filesizeformat, 300.5 | filesizeformat, 123456 | filesizeformat, '2048' | filesizeformat(binary=true)
table | attr('b') is defined, namespace(b=1) | attr('b'), table | pprint, ['x'] | random
'<b>a &amp;\\n b</b> <!-- c --> &eacute;&#65;' | striptags, [('a b', 1), ('c', '/')] | urlencode, 1.5 | urlencode
absent | default, absent | d(none), none | default(1), none | default(1, true), '' | default(boolean=true, default_value=2)
numbers | batch(3) | list, numbers | batch(linecount=3, fill_with=0) | list, numbers | slice(3, 0) | list
table | dictsort, table | dictsort(true), table | dictsort(false, 'value', true), table | items | list
numbers | first, numbers | last, table | first, table | last, [] | first is defined, numbers | reverse | list
numbers | sum, people | sum('age'), people | sum(attribute='age', start=1), numbers | min, numbers | max
words | min, words | max, words | max(true), people | min(attribute='age'), people | max(false, 'name')
words | sort, words | sort(true), words | sort(false, true), people | sort(attribute='age,name', reverse=true)
words | unique | list, words | unique(true) | list, people | unique(attribute='age') | list
people | groupby('age') | map('first') | list, people | groupby('pet', '-') | map(attribute='list') | list
numbers | join, numbers | join(d=0), people | join(', ', 'name'), [[1, 2]] | join(attribute=1), table | join
people | map(attribute='name') | list, people | map(attribute='pet', default='-') | list, words | map('upper') | list
words | map('replace', 'a', 'o') | list, words | map('center', width=5) | list, tools | map(attribute='x') | list
numbers | select('odd') | list, numbers | reject('>', 1) | list, [0, 1] | select | list, tools | select | list
people | selectattr('pet') | list, people | rejectattr('age', 'equalto', 7) | list, tools | selectattr('x') | list
people | selectattr('name', 'in', ['Al']) | first, 'y' if [] | select else 'n', 'y' if {} | items else 'n'
table | tojson, table | tojson(sort_keys=true, separators=(',', ':')), ['é'] | tojson(true, '\\t'), [[], {}] | tojson(indent=0)
[1e20, 1e-5, 1.0, none, true, (1, 2)] | tojson, {1: 0, none: 0, 1.5: 0, false: 0} | tojson
'{:.2f} {:03d} {:,} {:x}'.format(1.005, 7, 1234567, 255), '{0[b]} {0[a]}'.format(table), '{}'.format([1, 'a'])
'%05.1f %x %+d' | format(2.25, 255, 1), '{} {}'.format(1e20, true), '\\U0001F980\\U00000027\\a\\v\\/\\\\a\\d', '}} %}'
'a' 'b', "\\x41\\u00e9\\t\\101\\'", 1_000, 0x1f, 1 < 2 < 3, true + 1, (1 if false) is defined, [1, 2,], True, None
strftime_now('%Y') | length, strftime_now('%d %b %Y, %B %-d, %A') | wordcount, strftime_now('%x %X%z%Z %f %%z') | length
"""

STATEMENTS = [
    "{% set once = numbers | select %}{{ once | first }}{{ once | list }}{{ once | list }}",
    "{% for n in numbers | select('odd') %}{{ loop.index }}/{{ loop.length }}{{ loop.last }}{{ loop.nextitem }} "
    "{% endfor %}",
    "{% for n in numbers if n > 1 %}{{ loop.revindex0 }}{{ loop.cycle('a', 'b') }}{{ loop.changed(n) }}"
    "{{ loop.previtem }}{% else %}none{% endfor %}",
    "{% for n in numbers %}{% if n == 3 %}{% continue %}{% elif n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for key, value in table.items() %}{{ key }}={{ value }}{{ ',' if not loop.last }}{% endfor %}",
    "{% for age, group in people | groupby('age') %}{{ age }}:{{ group | length }} {% endfor %}",
    "{% for x in [[1, [2]], 3] recursive %}{{ loop(x) if x is iterable else x * loop.depth }}{% endfor %}",
    "{% set comma, turn = joiner(), cycler('a', 'b') %}{% for n in numbers %}{{ comma() }}{{ turn.next() }}"
    "{{ turn.current }}{% endfor %}{{ turn.reset() }}",
    "\\a{# it's #}\\v{% raw %}{{ '\\a' }}{% generation %}{% endraw %}{{ '{% generation %}' }}{{ 'a\\\nb' }}",
    "{% set a, _, b = 'x=y'.partition('=') %}{{ b }}{{ a }}",
    "{% set found = namespace(at=-1) %}{% for n in numbers %}{% set found.at = loop.index0 %}{% set n = 0 %}"
    "{% endfor %}{{ found.at }}",
    "{% set x = 1 %}{% generation %}\n  {% set x = 2 %}{{ x }}\n  {%- endgeneration %}\n{{ x }}",
    "{% filter upper | trim %} a {% endfilter %}{% set b | indent(1) %}b\nc{% endset %}{{ b }}{{ shout('d') }}",
    "{% macro twice() %}{{ caller(1) }}{{ caller(2) }}{% endmacro %}{% call(n) twice() %}{{ n }}{% endcall %}",
    "a\rb\r\n  {# c #}\n  {%+ if true +%}\n d {%- endif %}{% raw %}{{ e }}{% endraw %}",
    "{{ 1e20 }} {{ none }} {{ [1e-9, 'é\\n'] }} {{ absent }} {{ bos_token }} {{ pad_token is defined }}",
]

PRELUDE = """\
{% set table = {'b': 2, 'C': 1, 'a': 3} %}
{% set numbers = [3, 1, 2, 1] %}
{% set words = ['pear', 'Élan', 'apple', 'Pear', 'éden'] %}
{% set people = [{'name': 'bo', 'age': 7}, {'name': 'Al', 'age': 9, 'pet': 'cat'}, {'name': 'Cy', 'age': 7}] %}
{% macro shout(text, mark='!') %}{{ text }}{{ mark }}{% endmacro %}
"""

SEPARATOR = "¦"


def for_each_text(expressions):
    each = "{% for s in messages[:-1] | map(attribute='content') %}"
    return each + "{% for x in [" + expressions + "] %}{{ x }}" + SEPARATOR + "{% endfor %}{% endfor %}"


def printed(expressions):
    return "{% for x in [" + expressions + "] %}{{ x }}" + SEPARATOR + "{% endfor %}"


# By name. The messages are `TEXTS`, and one more.
CONSTRUCTS = {
    **{line: for_each_text(line) for line in OF_TEXT.strip().splitlines()},
    **{line: printed(line) for line in EXPRESSIONS.strip().splitlines()},
    **{
        f"is {test}": f"{{% for x in {VALUES} %}}{{{{ x is {test} }}}}¦{{% endfor %}}"
        for test in TESTS.split()
    },
    **{source: source for source in STATEMENTS},
}
