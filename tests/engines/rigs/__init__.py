"""What lets the makers' wheels run without their compiled extensions. No rig touches attention."""

import os
import sys
import types

DEVICE = os.environ.get("IXA_TEST_DEVICE")


def stand_in(module, **members):
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(members)


# The engines import torchvision, whose extension is built for one build of torch. None calls it.
stand_in("torchvision._meta_registrations")
