; A room for ALFWorld's engine. The test fills in which object must end on the counter.
(define (problem kitchen)
  (:domain alfred)
  (:objects
    agent1 - agent
    Apple_bar_1 Egg_bar_1 - object
    CounterTop_bar_1 Fridge_bar_1 Microwave_bar_1 - receptacle
    AppleType EggType KnifeType ButterKnifeType - otype
    CounterTopType FridgeType MicrowaveType SinkBasinType - rtype
    loc_bar_0 loc_bar_1 loc_bar_2 loc_bar_3 - location)
  (:init
    (atLocation agent1 loc_bar_0)
    (receptacleType CounterTop_bar_1 CounterTopType) (receptacleAtLocation CounterTop_bar_1 loc_bar_1)
    (receptacleType Fridge_bar_1 FridgeType) (receptacleAtLocation Fridge_bar_1 loc_bar_2) (openable Fridge_bar_1)
    (receptacleType Microwave_bar_1 MicrowaveType) (receptacleAtLocation Microwave_bar_1 loc_bar_3)
    (objectType Apple_bar_1 AppleType) (pickupable Apple_bar_1) (heatable Apple_bar_1)
    (objectType Egg_bar_1 EggType) (pickupable Egg_bar_1) (heatable Egg_bar_1)
    (inReceptacle Apple_bar_1 Fridge_bar_1) (objectAtLocation Apple_bar_1 loc_bar_2)
    (inReceptacle Egg_bar_1 Fridge_bar_1) (objectAtLocation Egg_bar_1 loc_bar_2)
    (canContain CounterTopType AppleType) (canContain CounterTopType EggType))
  (:goal (and (isHot WANTED_bar_1) (inReceptacle WANTED_bar_1 CounterTop_bar_1))))
