"""What memory knows of English before it is told anything: word forms and everyday synonyms."""

import re
from functools import lru_cache


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


BE = _set("am is are was were be been being")
DO = _set("do does did can could will would")
HAVE = _set("has have had")
ARTICLES = _set("a an the this these those any some all its his her their")
PREPOSITIONS = _set("of in on at for by with to from as about under into during")
ASKING = _set("what which who whom whose where when why how")
# These say that a question goes out along a relation and comes back along it.
SHARING = _set("same share shares shared sharing together co fellow common alongside")
OTHERS = _set("also other others else another too")
_JOINING = _set("'s and or that there please whoever")
_PRONOUNS = _set("""it he she they him them i me my we us our you your one ones someone somebody
    anyone something anything everything somewhere""")
FUNCTION_WORDS = BE.union(DO, HAVE, ARTICLES, PREPOSITIONS, ASKING, SHARING, OTHERS)
FUNCTION_WORDS |= _JOINING | _PRONOUNS
NEGATIONS = _set("not never no without except cannot")
# Words that a question can do without, unless a relation is called by them.
VAGUE = _set("""name person people thing list tell show give find know call fall get make take hold
    belong consider come go main primary current currently now exactly really originally first few
    example information detail fact world kind type sort many much use like""")

_IRREGULAR = dict(
    re.findall(
        r"(\w+):(\w+)",
        """
        wrote:write written:write won:win ran:run led:lead made:make built:build met:meet
        taught:teach bought:buy sold:sell spoke:speak spoken:speak sang:sing sung:sing drew:draw
        paid:pay drawn:draw knew:know known:know gave:give given:give took:take taken:take
        held:hold grew:grow began:begin begun:begin went:go came:come got:get sent:send left:leave
        lost:lose drove:drive driven:drive wore:wear worn:wear ate:eat eaten:eat saw:see seen:see
        flew:fly born:born wed:wed died:die dying:die used:use aged:age fell:fall chose:choose
        chosen:choose
        """,
    )
)
_PLURALS = {"children": "child", "people": "people", "wives": "wife", "men": "man"}

# One relation a line. Commas part words that are narrower than the first group and exclude each
# other. After "/" come the words for the relation's other end, and "=" marks a symmetric one.
# A word with "?" has this sense in a question, but not as the name of a relation.
_THESAURUS = """
parent, father dad daddy papa pa, mother mom mum mommy mama ma / child kid offspring heir progeny descendant, son, daughter
= spouse marry marriage wed partner couple consort mate darling sweetheart other_half better_half, husband, wife
= sibling, brother, sister
= colleague coworker workmate collaborator collaborate teammate associate
= friend pal buddy acquaintance
= neighbour neighbor border adjacent adjoin
= cousin
= rival competitor compete opponent enemy
adviser advisor advise advice mentor tutor supervisor supervise counsellor teacher teach / student advisee pupil mentee protege
manager manage boss supervisor / subordinate
leader lead head chief president ruler rule govern
employer employ work workplace company firm organisation organization office / employee staff worker
profession occupation job career vocation trade ?work for_a_living line_of_business
institution school university college educate education study attend graduate alma_mater organisation organization ?work ?employer
gender sex man woman male female
nationality nation citizenship citizen country homeland ?come_from
ethnicity ethnic ethnic_group race ancestry
religion religious faith belief believe worship creed denomination
birth born birthplace hometown native ?birthday ?come_from
death deathplace die dead pass_away kill perish
cause reason why how
location locate situate place where whereabouts site base address, city town village, country nation, region state province, continent
live reside residence home dwell stay address location / resident inhabitant
date time when, year, month, day birthday
age old
author write writer pen draft
create creator make maker build produce producer manufacture develop invent design
founder found establish
publish release issue launch come_out
own owner possess proprietor
fund finance sponsor donor back bankroll invest pay
buy buyer purchase acquire
sell seller vendor supply supplier
win award prize medal honour honor ?earn victory
cite citation reference refer quote bibliography
depend dependency require need rely
member membership join belong affiliate
team club side squad
position role post
part component contain include comprise
category type kind sort class genre style
topic about subject theme tag keyword label describe term word
language tongue speak
salary wage income ?pay earn
price cost worth
size area big large
height tall high
weight weigh heavy
colour color
population
capital
currency money
phone telephone phone_number
email email_address
blood_type blood_group
budget revenue profit
duration length long
rating rate score rank
hobby pastime interest
pet dog cat
car vehicle drive
food dish meal eat
music song sing instrument
illness disease diagnosis allergy
nickname alias
"""  # noqa: E501


@lru_cache(4096)
def lemma(word: str) -> str:
    """A word without its inflection, and without a final "e" so that all its forms agree."""
    word = _IRREGULAR.get(word) or _PLURALS.get(word) or word
    if len(word) > 3:
        word = re.sub(r"(?<=..)ie[sd]$", "y", word)
        word = re.sub(r"(?<=...)(ed|ing)$|(?<![siu])s$", "", word)
    return re.sub(r"(?<=...)e$|(?<=..([^s]))\1$", "", word)


@lru_cache(4096)
def stem(word: str) -> str:
    """What a verb and the nouns made from it share: "advised", "adviser" and "advisee"."""
    word = re.sub(r"(?<=..)ier$", "y", lemma(word))  # "supplier"
    return re.sub(r"(?<=...)(er|or|e)$|(?<=..[ac]t)ion$", "", word)


def is_past(word: str) -> bool:
    return word in _IRREGULAR or (len(word) > 4 and word.endswith("ed") and word[-3] != "e")


def is_doer(word: str) -> bool:
    return bool(re.search(r"...(er|or)s?$", word))


# A sense is a line of the thesaurus, an end of its relation (0 or 1) and a group (0 is the widest).
Sense = tuple[int, int, int]
SENSES: dict[str, list[Sense]] = {}  # by lemma
SYNONYMS: dict[str, list[Sense]] = {}  # by the word as it is spelt, for embedding
NAMING: dict[str, list[Sense]] = {}  # by lemma, without the senses marked "?"
SYMMETRIC: set[int] = set()  # line numbers
for _number, _line in enumerate(_THESAURUS.strip().splitlines()):
    if _line.startswith("="):
        SYMMETRIC.add(_number)
    for _end, _groups in enumerate(_line.lstrip("=").split("/")):
        for _group, _words in enumerate(_groups.split(",")):
            for _marked in _words.split():
                if (_word := _marked.lstrip("?")) == _marked:
                    NAMING.setdefault(lemma(_word), []).append((_number, _end, _group))
                SENSES.setdefault(lemma(_word), []).append((_number, _end, _group))
                SYNONYMS.setdefault(_word.replace("_", " "), []).append((_number, _end, _group))


_VERBS_WITH_DOERS = {stem(word) for word in SYNONYMS if is_doer(word)}


def is_action(word: str) -> bool:
    """Whether `word` is a verb such as "owns", and not a plural such as "parents"."""
    return word.endswith("s") and not is_doer(word) and stem(word) in _VERBS_WITH_DOERS


def senses(word: str) -> list[Sense]:
    return SENSES.get(lemma(word), [])


def naming_senses(word: str) -> list[Sense]:
    return NAMING.get(lemma(word), [])


def is_about(word: str, topic: str) -> bool:
    """Whether `word` is on the same line of the thesaurus as `topic`."""
    return any(line == senses(topic)[0][0] for line, _, _ in senses(word))
