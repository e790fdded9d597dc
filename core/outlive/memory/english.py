"""What a stemmer does not know about English."""

_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()

# Left out of a query that has other words. They are indexed, so "The Who" can be found.
_FUNCTION_WORDS = """
    a an the this that these those some any each every all both either neither such other another
    i me my mine myself we us our ours ourselves you your yours yourself yourselves he him his
    himself she her hers herself it its itself they them their theirs themselves
    what which who whom whose when where why how
    am is are was were be been being do does did doing done have has had having
    will would shall should can could might must
    s t d ll m re ve don doesn didn isn aren wasn weren hasn haven hadn wouldn shouldn couldn
    about above after against among around as at before below between by down during for from in
    into of off on onto out over through to toward towards under until up upon with within without
    and but or nor so if than then because while although though whether
    no not also too very just only there here again ever more most much many
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())

# Forms that are as often another word (left, saw, rose, lay, bit) are not here.
_IRREGULAR = """
    become became|begin began begun|break broke broken|bring brought|build built|buy bought
    |catch caught|choose chose chosen|come came|deal dealt|dig dug|draw drew drawn|dream dreamt
    |drink drank drunk|drive drove driven|eat ate eaten|fall fell fallen|feed fed|feel felt
    |fight fought|find found|fly flew flown|forget forgot forgotten|freeze froze frozen
    |get got gotten|give gave given|go goes went gone|grow grew grown|hang hung|hear heard
    |hide hid hidden|hold held|keep kept|know knew known|lead led|learn learnt|lend lent|lose lost
    |make made|mean meant|meet met|pay paid|ride rode ridden|run ran|say said|see seen|seek sought
    |sell sold|send sent|show shown|sing sang sung|sit sat|sleep slept|speak spoke spoken
    |spend spent|stand stood|steal stole stolen|swim swam swum|take took taken|teach taught
    |tell told|think thought|throw threw thrown|understand understood|wake woke woken
    |wear wore worn|win won|write wrote written
    |child children|foot feet|knife knives|man men|mouse mice|person people|shelf shelves
    |tooth teeth|wife wives|woman women
"""
BASE_FORMS = {
    form: base for base, *forms in map(str.split, _IRREGULAR.split("|")) for form in forms
}
