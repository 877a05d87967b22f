"""What leaves the store or looks after it: releases, exports, retraining, `gc` and `verify`."""
