from gaudi_card import card


def is_lazy():
    return card.lazy
